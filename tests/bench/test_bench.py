from dataclasses import replace

import pytest
from rich.console import Console

from headlong import HeadlongError, HeadlongWarning
from headlong.bench import measuring
from headlong.bench.display import tables
from headlong.bench.measuring import Sample, measure


def test_the_counts_of_a_report(llama):
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "no_repeat_ngram_size": 1}
    first, second = (llama.generate([start], **options).token_ids for start in (5, 6))
    samples = [Sample([5], options, "a"), Sample([6], options, "b")]
    report = measure("tiny", llama._runner, samples, ["iad"], [2])
    plain, iad, perfect = report.methods
    assert first != second
    assert (plain.speed.speed_up, plain.speed.tokens_per_pass, plain.acceptance_by_position) == (
        1,
        1,
        [],
    )
    # The one guess, the prompt's token, is banned from the answer.
    assert iad.acceptance_by_position == [0]
    assert (perfect.speed.tokens_per_pass, perfect.acceptance_by_position) == (8, [1] * 7)
    assert all(
        method.speed.identical == 2 and 0 < method.drafting_share < 1 for method in report.methods
    )
    assert [speed.rows for speed in iad.by_category.values()] == [1, 1]
    assert iad.quality == {}


def test_a_long_name_cuts_off_no_figure(llama):
    report = measure("tiny", llama._runner, [Sample([5], {"max_new_tokens": 8}, "a")], ["iad"], [2])
    report.methods[1] = replace(report.methods[1], name="trained:model=" + "folder/" * 9)
    console = Console(width=80, record=True)
    for table in tables(report, str):
        console.print(table)
    shown = console.export_text()
    assert "\N{HORIZONTAL ELLIPSIS}" not in shown
    assert all(f" {method.speed.tokens_per_second:.1f} " in shown for method in report.methods)


def test_no_contender_gains_from_another(llama):
    prompt = list(range(10, 40))
    one, other = llama._runner.afresh(), llama._runner.afresh()
    results = [
        next(runner.in_order([runner.prepare(prompt, {"max_new_tokens": 5, "logprobs": 0})], 1))
        for runner in (one, other, one)
    ]
    assert [result.stats.reused_tokens for result in results] == [0, 0, 29]
    assert results[0].logprobs == results[1].logprobs == results[2].logprobs


def test_rows_may_have_different_numbers_of_references():
    import sacrebleu

    texts = ["the cat sat on a mat", "a dog lay by the door", "unscored"]
    references = [["the cat sat on the mat", "a cat sat on a mat"], ["the dog lay by the door"], []]
    quality = measuring._quality(texts, [Sample("", {}, None, given) for given in references])
    streams = [[references[0][0], references[1][0]], [references[0][1], None]]
    assert quality["BLEU"] == pytest.approx(sacrebleu.corpus_bleu(texts[:2], streams).score)
    assert quality["chrF"] == pytest.approx(sacrebleu.corpus_chrf(texts[:2], streams).score)


def test_each_drafter_meets_each_verifier_that_takes_it(llama):
    options = {"max_new_tokens": 10, "temperature": 1, "seed": 0, "eos_token_id": []}
    samples = [Sample([5, 6], options), Sample([7], options)]
    verifiers = ["exact", "fuzzy:threshold=9"]
    with pytest.warns(HeadlongWarning, match=r"Left out iad \+ fuzzy"):
        report = measure("tiny", llama._runner, samples, ["iad", "sjd"], [2], verifiers=verifiers)
    assert [(m.name, m.drafter, m.verifier, m.speed.identical) for m in report.methods] == [
        ("none", "none", "exact", 2),
        ("iad", "iad", "exact", 2),
        ("sjd", "sjd", "exact", 2),
        ("sjd + fuzzy:threshold=9", "sjd", verifiers[1], 0),
        ("perfect draft", "perfect draft", "exact", 2),
    ]
    plain, _, _, fuzzy, _ = report.methods
    assert (fuzzy.guarantee, fuzzy.by_concurrency[2].identical) == ("changes the output", 0)
    for method in (plain, fuzzy):
        given = options | {"draft": method.drafter, "verifier": method.verifier, "logprobs": 0}
        results = llama.generate_batch([[5, 6], [7]], **given)
        logprobs = [entry.logprob for result in results for entry in result.logprobs]
        assert method.mean_logprob == pytest.approx(sum(logprobs) / 20)
    assert "What the verifiers trade" in [table.title for table in tables(report, str)]
    with pytest.raises(HeadlongError, match="iad gives none"):
        measure("tiny", llama._runner, samples, ["iad"], [], verifiers=verifiers)

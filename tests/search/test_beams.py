"""Beam search and its relatives, against transformers and against brute force."""

import itertools
import json

import numpy as np
import pytest
import torch
from drafters import invoke
from hypothesis import given, settings
from hypothesis import strategies as st
from naive import ENDS, PROMPT, Naive, ids, network
from support import scheduler_of
from tiny import VOCABULARY

import headlong
from headlong import HeadlongError
from headlong.files.glossary import read_glossary


def all_of(result):
    return [tuple(one.token_ids) for one in result.sequences]


@pytest.fixture(
    scope="module",
    params=["llama", "mistral", "t5", "marian", "mistral torch", "t5 torch"],
)
def pair(request, checkpoint):
    kind, *backend = request.param.split()
    folder = checkpoint(kind)
    return headlong.load(folder, backend=backend[0] if backend else "native"), network(folder)


@settings(max_examples=12)
@given(
    prompt=st.lists(st.integers(2, VOCABULARY - 1), min_size=1, max_size=12),
    beams=st.integers(2, 5),
    draft=st.sampled_from(["none", "auto", "copy"]),
    options=st.fixed_dictionaries(
        {"max_new_tokens": st.integers(1, 24), "eos_token_id": st.sampled_from([ENDS, ENDS[:6]])},
        optional={
            "length_penalty": st.sampled_from([0.0, 2.0, -1.0, 0.6]),
            "early_stopping": st.sampled_from([True, "never"]),
            "no_repeat_ngram_size": st.integers(1, 3),
            "repetition_penalty": st.just(1.4),
            "min_new_tokens": st.just(1),
            "renormalize_logits": st.just(True),
            "forced_eos_token_id": st.just(1),
        },
    ),
)
def test_the_hypotheses_are_those_of_transformers(pair, prompt, beams, draft, options):
    model, theirs = pair
    options = options | {"num_beams": beams, "num_return_sequences": beams}
    if options["max_new_tokens"] == 1:
        options.pop("forced_eos_token_id", None)
    given = torch.tensor([prompt])
    expected = theirs.generate(
        given,
        attention_mask=torch.ones_like(given),
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    result = model.generate(prompt, draft=draft, **options)
    start = 1 if theirs.config.is_encoder_decoder else len(prompt)
    lengths = (expected.beam_indices >= 0).sum(1)
    rows = zip(expected.sequences[:, start:].tolist(), lengths, strict=True)
    assert all_of(result) == [tuple(row[:length]) for row, length in rows]
    scores = [one.score for one in result.sequences]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), rel=1e-3, abs=1e-4)
    assert ids(result) == all_of(result)[0]


def test_drafts_save_passes_and_beams_share_their_keys(llama):
    options = {"num_beams": 4, "max_new_tokens": 80, "min_new_tokens": 80}
    slots, peak = scheduler_of(llama).slots, 0
    for chunk in llama.stream(PROMPT * 20, draft="none", **options):
        peak, plain = max(peak, slots.in_use), chunk.result
    assert peak < plain.stats.prompt_tokens + 4 * 80
    drafted = llama.generate(PROMPT * 20, draft="model:model=int8", **options)
    assert drafted.sequences == plain.sequences
    assert drafted.stats.passes < plain.stats.passes / 2
    assert 0 < drafted.stats.accepted <= drafted.stats.drafted


def test_logprobs_and_stop_strings(llama, checkpoint):
    naive = Naive(checkpoint())
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12, "logprobs": 1}
    for one in llama.generate(PROMPT, **options).sequences:
        steps = naive.steps(ids(one))
        assert [entry.logprob for entry in one.logprobs] == pytest.approx(steps, abs=1e-4)
        assert one.score == pytest.approx(np.mean(steps), abs=1e-4)
    whole = llama.generate(PROMPT, **options)
    stop = next(c for c in whole.text[3:] if c.isascii() and c not in whole.text[:3])
    stopped = llama.generate(PROMPT, stop=stop, length_penalty=0, **options)
    assert stopped.finish_reason == "stop"
    assert stop in naive.text(ids(stopped))
    assert stop not in stopped.text + naive.text(ids(stopped)[:-1])


def naive_beams(naive, width, score, is_over):
    """Every token is a candidate."""
    beams, finished = [()], []
    while beams and not is_over(finished):
        paths = [(*path, token) for path in beams for token in range(VOCABULARY)]
        paths.sort(key=score, reverse=True)
        finished += [path for path in paths[:width] if naive.ended(path)]
        beams = [path for path in paths if not naive.ended(path)][:width]
    return finished


@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_patience(llama, checkpoint, factor):
    naive = Naive(checkpoint(), limit=20, ends=ENDS)
    found = naive_beams(naive, 4, lambda p: sum(naive.steps(p)), lambda f: len(f) >= 4 * factor)
    options = {"num_beams": 4, "max_new_tokens": 20, "eos_token_id": ENDS}
    result = llama.generate(PROMPT, search={"name": "patience", "factor": factor}, **options)
    assert ids(result) == max(found, key=lambda path: np.mean(naive.steps(path)))
    if factor == 1:
        assert ids(result) == ids(llama.generate(PROMPT, early_stopping=True, **options))


@pytest.mark.parametrize("start", range(40, 46))
def test_best_first_finds_what_beam_search_does(llama, start):
    options = {"num_beams": 4, "max_new_tokens": 16, "eos_token_id": ENDS[:9], "draft": "none"}
    options["num_return_sequences"] = 1 + start % 3
    beam = llama.generate([start, 7], length_penalty=0, **options)
    assert llama.generate([start, 7], search="best-first", **options).sequences == beam.sequences


@pytest.mark.parametrize("kind", ["square", "variance", "max", "local", "greedy"])
def test_uid_with_a_beam_that_holds_everything_is_exact(llama, checkpoint, kind):
    naive, tokens = Naive(checkpoint(), limit=3), [40, 90, 150, 210]

    def objective(path):
        surprisals = -np.array(naive.steps(path))
        least = [-naive.logprobs(path[:at])[tokens].max() for at in range(3)]
        unevenness = {
            "square": (surprisals**2).sum(),
            "variance": surprisals.var(),
            "max": surprisals.max(),
            "local": (np.diff(surprisals, prepend=0) ** 2).mean(),
            "greedy": ((surprisals - least) ** 2).sum(),
        }
        return -surprisals.sum() - 3 * unevenness[kind]

    expected = sorted(itertools.product(tokens, repeat=3), key=objective, reverse=True)[:8]
    result = llama.generate(
        PROMPT,
        search=f"uid:kind={kind},weight=3",
        suppress_tokens=sorted(set(range(VOCABULARY)) - set(tokens)),
        num_beams=16,
        num_return_sequences=8,
        max_new_tokens=3,
        length_penalty=0,
    )
    assert all_of(result) == expected
    assert result.sequences[0].score == pytest.approx(objective(expected[0]), rel=1e-4)


def test_required_words_with_a_beam_that_holds_everything_are_placed_best(llama, checkpoint):
    naive = Naive(checkpoint(), limit=4)
    phrase, word = (tuple(naive.tokenizer(text).input_ids) for text in (" the cat", " dog"))
    tokens = [*phrase, *word, 90]
    assert len(tokens) == 4

    def has_both(path):
        return word[0] in path and phrase in itertools.pairwise(path)

    paths = filter(has_both, itertools.product(tokens, repeat=4))
    result = llama.generate(
        PROMPT,
        required_words=["the cat", "dog"],
        suppress_tokens=sorted(set(range(VOCABULARY)) - set(tokens)),
        num_beams=256,
        max_new_tokens=4,
    )
    assert ids(result) == max(paths, key=lambda path: sum(naive.steps(path)))


@pytest.mark.parametrize("beams", [1, 2, 5])
def test_every_answer_has_the_required_words_however_small_the_beam(llama, beams):
    words = ["one two three", "nine", "the door", "one one two"]
    options = {"num_beams": beams, "num_return_sequences": beams, "eos_token_id": ENDS[:3]}
    result = llama.generate(PROMPT, required_words=words, max_new_tokens=30, **options)
    assert all(word in one.text for word in words for one in result.sequences)


def test_a_required_word_may_follow_a_sign_and_outlasts_a_stop_string(chat, llama):
    options = {"required_words": "Rome", "json_schema": {"enum": ["Paris", "Rome"]}}
    assert chat.generate("What is the capital of France?", **options).text == '"Rome"'
    options = {"required_words": "nine", "max_new_tokens": 10, "stop": ["e", "\0"]}
    with pytest.raises(HeadlongError, match="found no answer"):
        llama.generate(PROMPT, **options)


def test_only_a_header_is_left_out_of_a_glossary(tmp_path):
    for first, size in (("Source;Target", 1), ("en-GB;de", 1), ("source code;Quellcode", 2)):
        (tmp_path / "terms.csv").write_text(f"{first}\ndoor;Pforte\n")
        assert len(read_glossary(str(tmp_path / "terms.csv"))) == size
        (tmp_path / "terms.csv").write_text(first)
        assert len(read_glossary(str(tmp_path / "terms.csv"))) == size - 1


@pytest.mark.parametrize(
    "content",
    [
        "Target,Source\nPforte,door\n",
        "Our terms\n\nen,de\ndoor,Pforte\n",
        "id;term;;translation;note\n1;door;;Pforte;old, formal\n",
    ],
)
def test_a_header_tells_where_the_terms_are(tmp_path, content):
    (tmp_path / "terms.csv").write_text(content)
    assert read_glossary(str(tmp_path / "terms.csv")) == {"door": "Pforte"}


def test_accents_that_are_saved_apart_make_no_difference(t5):
    prompt = "translate English to German: The café is open."
    composed = t5.generate(prompt, glossary={"café": "Büfett"})
    assert "Büfett" in composed.text
    assert t5.generate(prompt, glossary={"cafe\u0301": "Bu\u0308fett"}).text == composed.text


def test_a_glossary_holds_for_the_terms_that_each_row_has(t5, tmp_path):
    glossary = {"door": "Pforte", "front door": "Portal", "cat": "Mieze", "he": "Bube"}
    ask = "translate English to German: {}".format
    texts = ["The Door is green.", "The front door is open.", "The catalogue is long."]
    door, portal, neither = t5.generate_batch(map(ask, texts), glossary=glossary)
    assert "Pforte" in door.text
    assert ("Portal" in portal.text, "Pforte" in portal.text) == (True, False)
    assert neither.sequences == t5.generate(ask(texts[2]), num_beams=4).sequences
    with pytest.raises(HeadlongError, match="cannot write '東京'"):
        t5.generate(ask("Tokyo"), required_words="東京")

    (tmp_path / "terms.csv").write_text("English;German\r\ndoor; Pforte;\r\n\r\n", "utf-16")
    flags = ["--glossary", str(tmp_path / "terms.csv"), "--json"]
    printed = invoke("generate", "google-t5/t5-small", ask(texts[0]), *flags).stdout
    assert json.loads(printed)["sequences"][0]["text"] == door.text


@pytest.mark.parametrize(
    ("content", "problem"),
    [("a,b\nc\n", "Line 2"), ("a,b,c\n", "Line 1"), ("a\tb\na\tc\n", "a second time")],
)
def test_a_bad_glossary_is_refused_by_its_line(tmp_path, content, problem):
    (tmp_path / "terms.csv").write_text(content)
    with pytest.raises(HeadlongError, match=problem):
        read_glossary(str(tmp_path / "terms.csv"))


def test_a_checkpoints_beams_give_way_only_to_another_way_of_decoding(folder):
    (folder / "generation_config.json").write_text('{"num_beams": 3, "length_penalty": 2.0}')
    model, options = headlong.load(folder), {"max_new_tokens": 6}
    explicit = model.generate(PROMPT, num_beams=3, length_penalty=2, **options)
    assert model.generate(PROMPT, **options).sequences == explicit.sequences
    assert model.generate(PROMPT, num_beams=1, **options).sequences is None
    assert model.generate(PROMPT, temperature=1, **options).sequences is None
    assert model.generate(PROMPT, search="lattice:budget=4", **options).sequences
    with pytest.raises(HeadlongError, match="set num_beams to 1"):
        model.generate(PROMPT, draft="iad")

"""The drafters that recall, their tables, and the corpus, against naive versions."""

import json
import random
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    T5,
    answer_of,
    draft_context,
    finished,
    open_sequence,
    path_to,
    replay,
    request_for,
    run_rows,
    scheduler_of,
    target_of,
)
from typer.testing import CliRunner

import headlong
from headlong.api import corpus as corpora
from headlong.cli import app
from headlong.core.costs import CostCurve
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.options import Options
from headlong.core.request import Request
from headlong.engine.registry import parse_drafter
from headlong.speculative.drafter import DraftContext
from headlong.speculative.nodes import as_draft
from headlong.speculative.retrieval import ngrams, successors
from headlong.speculative.retrieval.aligner import Aligner
from headlong.speculative.retrieval.evidence import EARLIER, evidence_acceptance
from headlong.speculative.retrieval.proposer import start_retrieval
from headlong.speculative.retrieval.stores import IndexedCorpus, RetrievalSettings
from headlong.speculative.retrieval.suffix_index import BREAK, SUFFIXES, SuffixIndex
from headlong.speculative.target import TenantState

TEXTS = st.lists(st.integers(0, 3), max_size=40)
PROMPT = "one two three four five six"
LONG = {"max_new_tokens": 40, "eos_token_id": []}


class Numbers:
    """A vocabulary in which each token is a word."""

    starts_with_space = True

    def spell(self, token):
        return f" {token}"

    def split(self, spelling):
        return []


def request_of(tokens):
    return Request(
        options=Options(), vocabulary=Numbers(), input=tokens, prompt=tokens, max_new_tokens=999
    )


def with_corpus(*texts):
    target = target_of()
    target.supplies.put(RetrievalSettings(IndexedCorpus(texts)))
    return target


def paths_of(draft):
    return {tuple(draft.tokens[at] for at in path_to(draft, node)) for node in range(len(draft))}


def followers(text, context):
    size = len(context)
    return [text[at] for at in range(size, len(text)) if text[at - size : at] == list(context)]


class Counting:
    """Scores by which the tokens after t are t + 1, t + 2 and so on."""

    def __init__(self, root, draft):
        self.tokens, self.asked = [root, *draft.tokens], []

    def top(self, row, count):
        self.asked.append(row)
        return [(self.tokens[row] + 1 + rank, -3.0 * rank) for rank in range(count)]

    rough_top = top


@given(TEXTS, TEXTS)
def test_the_archive_finds_the_latest_of_the_longest_matches(text, context):
    archive = SuffixIndex(2**15)
    archive.add(text)
    expected = [
        (size, end)
        for size in SUFFIXES
        for end in range(size, len(text))
        if size <= len(context) and text[end - size : end] == context[-size:]
    ]
    match = archive.longer(tuple(context), None)
    assert (match and (match.length, match.end - 1)) == max(expected, default=None)


def test_a_full_archive_forgets_and_never_invents():
    archive, rng = SuffixIndex(64), random.Random(0)
    texts = [[rng.randrange(50) for _ in range(rng.randint(4, 90))] for _ in range(60)]
    found = 0
    for count, text in enumerate(texts, 1):
        archive.add(text)
        for context in (tuple(earlier[:3]) for earlier in texts[:count]):
            if match := archive.longer(context, None):
                found += 1
                held = archive.tokens[match.end - match.length : match.end]
                assert tuple(held) == context[-match.length :]
    assert 20 < found < 200
    assert len(archive.tokens) == 66


def test_the_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(successors, "_MAX_ROWS", 20)
    monkeypatch.setattr(ngrams, "_MAX_CONTEXTS", 20)
    table, counts = successors.Successors(), ngrams.NGrams()
    for token in range(100):
        table.learn((token, 7), [(token, 1.0)])
        counts.count((token,), 1)
        counts.count((7,), token)
    assert len(table.rows) == 20
    assert len(table.rows[7,][1]) <= successors.WIDTH
    assert sum(bool(counts.after((token,))) for token in range(100)) == 20
    assert len(counts.after((7,))) == 16


@given(st.lists(TEXTS, min_size=1, max_size=3), st.integers(0, 4), st.integers(0, 4))
def test_the_corpus_counts_its_trigrams(texts, first, second):
    counts = Counter(token for text in texts for token in followers(text, [first, second]))
    seen, shares = IndexedCorpus(texts).trigrams.after((first, second), 9)
    assert seen == counts.total()
    assert dict(shares) == {token: count / seen for token, count in counts.items()}
    assert shares == sorted(shares, key=lambda entry: -entry[1])
    assert IndexedCorpus(texts).trigrams.after((BREAK, second), 9) == (0, [])


@given(TEXTS.filter(len), TEXTS)
def test_anpd_follows_the_paper_s_rule(prompt, answer):
    drafting = parse_drafter("anpd:order=4,length=5").start(request_of(prompt), target_of())
    drafting.advance(answer)
    text, chain = prompt + answer, []
    while len(chain) < 5:
        contexts = [(text + chain)[-size:] for size in (3, 2, 1)]
        if not (seen := next(filter(None, (followers(text, c) for c in contexts)), None)):
            break
        chain.append(max(reversed(seen), key=seen.count))
    assert list(drafting.propose(draft_context(99)).tokens) == chain


def test_recycle_learns_from_rejected_rows_and_goes_deepest_along_the_best():
    drafting = parse_drafter("recycle:length=7,depth=3").start(request_of([10]), target_of())
    assert len(drafting.propose(draft_context(9))) == 0
    rejected = Draft.chain([11, 12, 13, 14], Origin.INPUT)
    drafting.observe(rejected, Counting(10, rejected))
    drafting.advance([11])
    assert paths_of(drafting.propose(draft_context(9))) == {
        (12,), (12, 13), (12, 13, 14), (13,), (12, 14), (13, 14), (14,),
    }  # fmt: skip


def test_aded_finds_the_likeliest_paths_and_then_follows_the_model():
    texts = [[1, 2, 3, 4, 5]] * 6 + [[1, 2, 6, 7, 8]] * 3 + [[1, 2, 9, 9]]
    target, method = with_corpus(*texts), parse_drafter("aded:length=6,depth=3")
    with closing(method.start(request_of([1, 2]), target)) as drafting:
        likeliest = {tuple(text[2:end]) for text in texts[:9] for end in (3, 4, 5)}
        assert paths_of(drafting.propose(draft_context(9))) == likeliest
        drafting.advance([20, 21, 1, 2] * 6)
    later = parse_drafter("aded:length=2").start(request_of([1, 2]), target)
    assert paths_of(later.propose(draft_context(9))) == {(20,), (20, 21)}


def test_suffix_drafts_in_proportion_to_its_match_and_stops_with_the_text():
    drafting = parse_drafter("suffix").start(request_of([99]), with_corpus(range(13), [50, 51]))
    drafting.advance([1, 2])
    assert drafting.propose(draft_context(99)).tokens == [3, 4, 5, 6]
    drafting.advance([3, 4, 5])
    assert drafting.propose(draft_context(99)).tokens == list(range(6, 13))


def test_graft_prunes_where_the_model_is_unsure_and_fills_up(llama):
    request, target = request_for(llama, PROMPT), scheduler_of(llama).target
    llama.generate(PROMPT, draft="recycle:length=60", **LONG)
    truth = llama.generate(PROMPT, draft="none", **LONG).token_ids

    def draft_of(options):
        method = parse_drafter(f"graft:model=int8,depth=4,{options}")
        with (
            closing(open_sequence(llama, request.input)) as sequence,
            closing(method.start(request, target)) as drafting,
        ):
            run_rows(sequence.rows(request.prompt, scored=False))
            sequence.accept()
            drafting.advance(truth[:1])
            return finished(
                drafting.propose(DraftContext(9, CostCurve(4, 0.1), sequence, truth[:1]))
            )

    assert tuple(truth[1:5]) in paths_of(draft_of("length=4,width=1,confidence=0"))
    assert Counter(draft_of("length=15,confidence=0").origins) == {Origin.MODEL: 15}
    assert Counter(draft_of("length=15,confidence=1").origins) == {
        Origin.MODEL: 2,
        Origin.MEMORY: 13,
    }


def test_evidence_becomes_calibrated():
    worth, rng = evidence_acceptance(), random.Random(0)
    for _ in range(3000):
        evidence = [(EARLIER + token, token, worth.estimates[EARLIER + token]) for token in (0, 7)]
        weights = {token: weight for _, token, weight in evidence}
        worth.record_choice(evidence, weights, rng.choices([0, 7, 9], [0.6, 0.1, 0.3])[0])
    total = 1 + sum(weights.values())
    assert [weight / total for weight in weights.values()] == pytest.approx([0.6, 0.1], abs=0.06)


def test_retrieval_learns_a_language_and_knows_its_chances():
    rng, target = random.Random(1), target_of()
    language = {token: rng.sample(range(200), 3) for token in range(200)}
    expected = right = 0
    for number in range(120):
        token = rng.randrange(200)
        with closing(start_retrieval(request_of([1000 + number, token]), target)) as retriever:
            for _ in range(30):
                guesses = list(islice(retriever.guesses(1), 2))
                assert guesses == sorted(guesses, key=lambda guess: -guess.chance)
                (token,) = rng.choices(language[token], [0.6, 0.25, 0.15])
                retriever.observe(as_draft(guesses), object())
                retriever.advance(token)
                if number >= 80:
                    expected += sum(guess.chance for guess in guesses) / 1200
                    right += any(guess.token == token for guess in guesses) / 1200
    assert right > 0.7
    assert expected == pytest.approx(right, abs=0.05)


def test_the_cheap_sources_recycle_only_rows_that_are_at_hand():
    target = target_of()
    target.curves[None] = CostCurve(2, 0.1)
    retriever = start_retrieval(request_of([1]), target)
    draft = Draft.chain([10, 20, 30, 40], Origin.INPUT)
    scores = Counting(1, draft)
    retriever.observe(draft, scores)
    for token in (10, 20, 40):
        retriever.advance(token)
    assert scores.asked == [2, 3, 4]
    assert next(retriever.guesses(1)).token == 41


def test_a_sure_copy_is_left_to_the_aligner():
    request, text = request_of(list(range(100, 300))), range(100, 120)
    guessers = start_retrieval(request, target_of()), Aligner(request, target_of())
    for retriever in guessers:
        for token in text:
            retriever.advance(token)
    assert list(guessers[0].guesses(99)) == list(guessers[1].guesses(99))


def test_what_is_imagined_leaves_no_trace():
    request, texts = request_of([1, 2, 3]), np.random.default_rng(0).integers(0, 5, (2, 30))
    trees = []
    for imagined in (texts[0].tolist(), []):
        retriever = start_retrieval(request, with_corpus(texts[1].tolist()))
        fork = retriever.fork()
        for token in imagined:
            fork.advance(token)
        retriever.advance(2)
        trees.append(list(islice(retriever.guesses(5), 20)))
    assert trees[0] == trees[1] != []


def test_auto_recalls_the_answer_to_the_same_input_among_similar_ones():
    tenant_state, ending = TenantState(), list(range(30))
    requests = [request_of([first, *ending]) for first in (40, 41)]
    answers = [list(range(100, 130)), list(range(200, 230))]
    for request, answer in zip(requests, answers, strict=True):
        assert len(replay("auto", request, answer, tenant_state=tenant_state)) == 30
    passes = replay("auto", requests[0], answers[0], tenant_state=tenant_state)
    assert passes[0][1] > 5
    assert len(passes) <= 3


@pytest.mark.parametrize("draft", ["auto:model=none", "suffix", "recycle", "aded"])
@pytest.mark.parametrize("remember", [True, False])
def test_remember_decides_whether_a_request_helps_the_next(checkpoint, draft, remember):
    model = headlong.load(checkpoint(), remember=remember, threads=1)
    request, target = request_for(model, PROMPT), scheduler_of(model).target
    first = model.generate(PROMPT, draft=draft, **LONG)
    with closing(parse_drafter(draft).start(request, target)) as drafting:
        guesses = finished(drafting.propose(draft_context(9)))
    recalled = zip(guesses.tokens, guesses.parents, guesses.origins, strict=True)
    assert ((first.token_ids[0], ROOT, Origin.MEMORY) in recalled) == remember
    assert (Origin.MEMORY in guesses.origins) == remember
    again = model.generate(PROMPT, draft=draft, **LONG)
    assert answer_of(again) == answer_of(first)
    assert bool(again.stats.reused_tokens) == remember


def test_a_corpus_drafts_a_real_answer(t5):
    prompt = "translate English to German: The old man walked to the harbour in the morning."
    plain = t5.generate(prompt, draft="none")
    model = headlong.load(T5, corpus=["Guten Tag.", plain.text], remember=False, threads=1)
    for draft in ("suffix", "aded"):
        result = model.generate(prompt, draft=draft)
        assert answer_of(result) == answer_of(plain)
        assert result.stats.passes <= plain.stats.passes / 2


def test_a_corpus_file_is_text_or_json_lines(tmp_path):
    (text := tmp_path / "a.txt").write_text("Grüße\r\n\r\n  zwei", encoding="utf-16", newline="")
    assert corpora.read_corpus(text) == ["Grüße\n\n  zwei"]
    rows = [{"text": "a", "input": "uncached"}, {"n": 1, "input": "b", "references": ["c", " "]}]
    (lines := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert corpora.read_corpus(str(lines)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"a\0b\0\0\0\0c", "not a text file"),
        ("a.txt", b"\xc3\xa9\n\xe9", "save the corpus as UTF-8"),
        ("a.txt", b" \n", "has no text"),
        ("a.txt", b"a" * 101, "more than 100 characters"),
        ("a.txt", b"a" * 1001, "is larger than"),
        ("a.jsonl", b'{"text": "a"}\n{"text"', "line 2 of the corpus"),
        ("a.jsonl", b'{"text": "\\ud800"}', "lone surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_corpus_file_is_refused_before_the_model(
    tmp_path, monkeypatch, name, content, message
):
    monkeypatch.setattr(corpora, "MAX_CHARACTERS", 100)
    monkeypatch.setattr(corpora, "MAX_FILE_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(headlong.HeadlongError, match=message):
        headlong.load(tmp_path / "no model", corpus=tmp_path / name)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"corpus": "no such file"}, "Cannot read"),
        ({"corpus": "-"}, "name a file"),
        ({"corpus": "A text,\nnot a path."}, "list of texts"),
        ({"corpus": 3}, "list of texts"),
        ({"corpus": ["a", None]}, "Each text of corpus"),
        ({"corpus": []}, "has no text"),
        ({"corpus": ["a" * 2**22, "b"]}, "4,194,304 characters"),
        ({"remember": "no"}, "true or false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_keywords_are_refused_before_the_model(tmp_path, given, message):
    with pytest.raises(headlong.HeadlongError, match=message):
        headlong.load(tmp_path / "no model", **given)


def test_the_flags_reach_the_model(checkpoint, tmp_path):
    (rows := tmp_path / "rows.txt").write_text(f"{PROMPT}\n{PROMPT}\n")

    def second_row(*flags):
        options = ["--draft=suffix", "--max-new-tokens=20", "--batch-size=1", "--threads=1"]
        done = CliRunner().invoke(app, ["run", str(checkpoint()), str(rows), *options, *flags])
        return done.exception or json.loads(done.stdout.splitlines()[1])["stats"]

    assert second_row()["passes"] == 1
    assert second_row("--no-remember")["drafted"] == 0
    assert "Cannot read" in str(second_row("--corpus", str(tmp_path / "missing")))

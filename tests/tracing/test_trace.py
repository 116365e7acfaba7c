"""The page that shows how an answer was decoded."""

import random
from types import SimpleNamespace

import pytest
from drafters import invoke
from masked import save_masked
from support import random_tree, scheduler_of

import headlong
from headlong import HeadlongError
from headlong.core import trace
from headlong.core.draft import ROOT, Draft, Origin
from headlong.core.trace import Pass
from headlong.tracing.dependencies import Dependence, dependencies
from headlong.tracing.trees import lay_out

MARKUP = '</div><script>document.title="x"</script><img src=x onerror="alert(1)"> &amp; {{ 7*7 }}'


def texts(browser, selector):
    found = browser.find_elements("css selector", selector)
    return [element.get_attribute("textContent").strip("\n") for element in found]


def test_the_page_shows_each_pass_and_keeps_markup_as_text(chat, browser, tmp_path):
    page = tmp_path / "trace.html"
    prompt = f"{MARKUP}\n" * 3
    result = chat.generate(
        prompt,
        raw=True,
        draft="copy",
        prediction=f"{MARKUP[:30]} no no no",
        max_new_tokens=50,
        trace=page,
    )
    assert MARKUP in result.text
    browser.get(page.as_uri())
    stats = result.stats
    assert browser.title == "Headlong trace"
    assert texts(browser, "script, img, link, svg") == []
    assert browser.get_log("browser") == []
    assert texts(browser, ".written") == [result.text.strip("\n")]
    assert texts(browser, ".prompt") == [prompt.strip("\n")]
    assert len(texts(browser, ".pass")) == stats.passes
    assert len(texts(browser, ".token.accepted:not(.own)")) == stats.accepted > 0
    assert len(texts(browser, ".token.rejected")) == stats.drafted - stats.accepted > 0
    predicted = [stats.accepted_prediction_tokens, stats.rejected_prediction_tokens]
    assert list(map(int, texts(browser, ".sources .prediction td + td"))) == predicted
    shares = [int(share[:-1]) for share in texts(browser, ".times td:last-child")]
    assert sum(shares) == pytest.approx(100, abs=2)


@pytest.mark.parametrize("length", [180, 700])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"search": "first-finish:n=1", "temperature": 1}]
)
def test_the_prompt_has_its_share_of_the_time_and_the_passes(
    checkpoint, browser, tmp_path, monkeypatch, length, options
):
    model, page, rows = headlong.load(checkpoint(), context_length=1024), tmp_path / "t.html", []
    decoder = scheduler_of(model).backend.decoder
    run = decoder.run
    # On this clock, each row takes a millisecond and nothing else takes any time.
    monkeypatch.setattr(decoder, "run", lambda batch: rows.extend(batch[0].tokens) or run(batch))
    monkeypatch.setattr(trace, "time", SimpleNamespace(perf_counter=lambda: len(rows) / 1000))
    result = model.generate([7] * length, max_new_tokens=8, draft="none", trace=page, **options)
    browser.get(page.as_uri())
    assert texts(browser, ".in-prefill td:nth-child(2)") == [f"{length - 1}.0"]
    assert texts(browser, "tr.in-model td:nth-child(2)") == [f"{len(rows) - length + 1}.0"]
    assert len(texts(browser, ".pass")) == result.stats.passes
    assert f"in {result.stats.passes} passes" in texts(browser, "summary")[0]


def test_a_diffusion_models_prompt_has_a_share_of_the_time(browser, tmp_path):
    page = tmp_path / "trace.html"
    model = headlong.load(save_masked(tmp_path, "llada"))
    result = model.generate([7] * 180, max_new_tokens=4, trace=page)
    browser.get(page.as_uri())
    prefill, _, layers, _ = map(float, texts(browser, ".times td:nth-child(2)"))
    assert prefill > layers
    assert len(texts(browser, ".pass")) == result.stats.passes


@pytest.mark.parametrize("options", [{"draft": "none"}, {"draft": "copy"}, {"num_beams": 2}])
def test_a_character_of_several_tokens_is_shown_whole(llama, browser, tmp_path, options):
    page, text = tmp_path / "trace.html", "é 😀😀 抹茶!"
    llama.generate("the", regex=text, prediction="é 😀😎 抹", trace=page, **options)
    browser.get(page.as_uri())
    assert texts(browser, ".written") == [f"{text}</s>"]
    assert "".join(texts(browser, ".token.accepted")).replace("…", "") == f"{text}</s>"
    assert "\N{REPLACEMENT CHARACTER}" not in page.read_text()


def test_the_counts_of_a_search_are_those_of_its_stats(t5, browser, tmp_path):
    page, prompt = tmp_path / "trace.html", "translate English to German: The door is green."
    expected = t5.generate(prompt, num_beams=3, draft="none").text
    stats = t5.generate(prompt, num_beams=3, draft="copy", prediction=expected, trace=page).stats
    browser.get(page.as_uri())
    assert stats.drafted > stats.accepted > 0
    counts = [stats.accepted, stats.drafted - stats.accepted]
    assert list(map(int, texts(browser, ".sources td + td"))) == counts
    assert len(texts(browser, ".pass")) == stats.passes
    assert "search beam" in texts(browser, "summary")[0]


@pytest.mark.parametrize("draft", ["pj", "lookahead"])
def test_jacobi_methods_get_a_dependency_graph(t5, browser, tmp_path, draft):
    page = tmp_path / "trace.html"
    chunks = t5.stream(
        "translate English to German: The door is green.",
        draft=draft,
        max_new_tokens=20,
        trace=page,
    )
    result = list(chunks)[-1].result
    browser.get(page.as_uri())
    assert len(texts(browser, "svg .node")) == len(result.token_ids)
    assert texts(browser, ".written")[0].strip() == f"{result.text}</s>"


def test_a_token_depends_on_what_was_right_when_it_settled():
    def step(guesses, start, end):
        return Pass(Draft.chain(guesses, Origin.MODEL), [], start, end, {})

    # The first pass gets 3 right without 1, the second gets 5 right from 1 and 3, and 6 was luck.
    passes = [
        step([0, 0, 0, 0, 0, 6], 0, 1),
        step([0, 3, 0, 0, 6], 1, 2),
        step([3, 0, 5, 6], 2, 4),
        step([5, 6], 4, 7),
    ]
    assert dependencies(passes, range(1, 8)) == [
        Dependence(1, 0, []),
        Dependence(2, 1, []),
        Dependence(1, 0, []),
        Dependence(3, 3, []),
        Dependence(2, 1, [2]),
        Dependence(0, 0, []),
        Dependence(4, 6, []),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_guess_has_a_cell_of_its_own_beside_its_parent(seed):
    parents = random_tree(random.Random(seed), 30, 9).parents
    draft = Draft(range(30), parents, [Origin.INPUT] * 30)
    cells = {cell.token: cell for cell in lay_out(Pass(draft, [0], 0, 2, {}), [0, 99])}
    assert len({(cell.row, cell.column) for cell in cells.values()}) == 31
    for node, parent in enumerate(parents):
        place = (1, 0) if parent == ROOT else (cells[parent].row, cells[parent].column)
        assert (cells[node].row - cells[node].drop, cells[node].column - 1) == place


def test_commands_write_traces_and_replace_nothing_else(checkpoint, tmp_path):
    page, source = tmp_path / "trace.html", tmp_path / "in.txt"
    source.write_text("one two\nthe fox\n")
    for arguments, answers in [(["generate", "the"], 1), (["run", str(source)], 2)]:
        command = [
            arguments[0],
            str(checkpoint()),
            arguments[1],
            "--max-new-tokens",
            "4",
            "--trace",
        ]
        assert invoke(*command, str(page)).exit_code == 0
        assert page.read_text().count('class="answer"') == answers
        with pytest.raises(HeadlongError, match="is not a trace"):
            invoke(*command, str(source))

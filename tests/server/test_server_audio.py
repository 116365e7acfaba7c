"""The routes for audio, through OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pysubs2
import pytest
from servers import serving, user
from spoken import GERMAN, SENTENCES, WHISPER, babble, pause, save_audio, say, talk, words_of

FIRST, ORIGIN = SENTENCES[0], "http://localhost:5173"


@pytest.fixture(scope="module")
def server():
    flags = "--upload-limit", 2, "--duration-limit", 100, "--cors-origin", ORIGIN
    with serving(WHISPER, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    return lambda samples: save_audio(folder / "a.flac", samples, "flac").read_bytes()


@pytest.fixture
def create(server, file):
    def create(samples=None, **fields):
        fields = {"model": "m", "file": file(say(FIRST) if samples is None else samples)} | fields
        return server.client().audio.transcriptions.create(**fields)

    return create


def form(content, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts += [b'name="file"; filename="a"\r\n\r\n' + content] * bool(content)
    body = b"".join(b"--x\r\nContent-Disposition: form-data; %s\r\n" % part for part in parts)
    return body + b"--x--\r\n", {"Content-Type": "multipart/form-data; boundary=x"}


def test_each_format(create):
    reply = create(
        language="en",
        prompt="Good morning.",
        temperature=0,
        chunking_strategy={"type": "server_vad"},
    )
    assert (reply.text, reply.usage.seconds) == (FIRST, len(say(FIRST)) / 16000)
    assert create(response_format="text") == f"{FIRST}\n"
    for kind in ("srt", "vtt"):
        (cue,) = pysubs2.SSAFile.from_string(create(response_format=kind), kind)
        assert cue.text == FIRST


def test_verbose_json_fits_the_clients_schema(create):
    reply = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    reply = openai.types.audio.TranscriptionVerbose.model_validate(reply.model_dump())
    assert (reply.language, [word.word for word in reply.words]) == ("english", FIRST.split())
    assert -1 < reply.segments[0].avg_logprob < 0
    assert create(response_format="verbose_json").words is None


def test_a_stream_adds_up_to_the_librarys_text(create, real, file):
    *deltas, done = create(samples := talk(35), stream=True)
    expected = real(WHISPER).transcribe(file(samples)).text
    assert ("".join(one.delta for one in deltas), done.text) == (expected, expected)
    assert len(deltas) > 1
    assert [event.text for event in create(pause(1), stream=True)] == [""]


def test_translation(server, file):
    german = file(say(*GERMAN))
    create = server.client().audio.translations.create
    reply = create(model="m", file=german, extra_body={"language": "de", "num_beams": 2})
    assert words_of(reply.text)[:2] == ["i", "have"]


def test_requests_at_once_get_their_own_words(server, file):
    create, files = server.client().audio.transcriptions.create, [file(say(s)) for s in SENTENCES]

    def text_of(content):
        return create(model="m", file=content).text

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(text_of, files[:3])) == [text_of(one) for one in files[:3]]


def test_a_truncated_file_has_a_warning(server, file):
    content = file(talk(1))
    _, headers, body = server.ask("/v1/audio/transcriptions", *form(content[: len(content) // 3]))
    assert json.loads(body)["warnings"] == [headers["Headlong-Warning"]]
    assert "cut short" in headers["Headlong-Warning"]


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"samples": pause(101)}, 413, "at most 100 seconds"),
        ({"file": b"No sound."}, 400, "no audio or video file"),
        ({"model": "whisper-1"}, 404, "does not exist"),
        ({"language": "Klingon"}, 400, "lacks the language"),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "has no times"),
        ({"response_format": "srt", "stream": True}, 400, "cannot be streamed"),
        ({"include": ["logprobs"]}, 400, "'include' is not supported"),
        ({"extra_body": {"draft": "/etc"}}, 400, "'draft' is not supported"),
        ({"extra_body": {"num_beams": 17}}, 400, "num_beams"),
    ],
)
def test_what_is_refused(create, fields, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        create(**fields)
    assert refusal.value.status_code == status


def test_bodies_that_are_no_upload(server):
    def status(body, headers):
        return server.ask("/v1/audio/transcriptions", body, headers)[0]

    body, headers = form(b"a" * 100)
    assert status(b"", headers | {"Content-Length": str(2**21 + 1)}) == 413
    assert status("{}", {"Content-Type": "application/json"}) == 400
    assert status(*form(b"", file="a.wav")) == 400
    assert status(b"--y", headers) == 400
    assert status(body[:-30], headers) == 400


def test_only_an_invited_page_may_upload(server, file):
    body, headers = form(file(pause(1)))
    for origin, status in {ORIGIN: 200, "http://localhost:1": 403, "null": 403}.items():
        sent = headers | {"Origin": origin}
        assert server.ask("/v1/audio/transcriptions", body, sent)[0] == status


def test_a_client_that_leaves_ends_the_work(server, file):
    left = server.metric("requests_total", status="499")
    connection = server.begin("/v1/audio/transcriptions", *form(file(talk(70))))
    server.await_metric("running", 1)
    connection.close()
    server.await_metric("requests_total", left + 1, status="499")
    server.await_metric("running", 0)
    server.await_metric("cache_tokens", 0)


def test_an_upload_takes_a_place_in_the_queue(whisper_folder):
    body, headers = form(b"a" * 100)
    with serving(whisper_folder, "--batch-size", 1, "--queue-size", 0) as server:
        longer = headers | {"Content-Length": "999"}
        with closing(server.begin("/v1/audio/transcriptions", body[:-30], longer)):
            server.ask("/health")
            assert server.ask("/v1/audio/transcriptions", body, headers)[0] == 429


def test_each_kind_of_server_names_what_it_takes(server, checkpoint, file):
    with pytest.raises(openai.BadRequestError, match="takes only audio"):
        server.client().chat.completions.create(model="m", messages=user("Hello"))
    with serving(checkpoint()) as other, pytest.raises(openai.BadRequestError, match="no audio"):
        other.client().audio.transcriptions.create(model="m", file=file(babble(0.1)))

"""A few bytes of a file on the hub."""


def read_range(
    repository: str, filename: str, revision: str | None, start: int, stop: int
) -> bytes:
    """Fewer if the hub sends fewer. The client's errors pass through."""
    from huggingface_hub import hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

    url, data = hf_hub_url(repository, filename, revision=revision), bytearray()
    headers = build_hf_headers() | {
        "Range": f"bytes={start}-{stop - 1}",
        "Accept-Encoding": "identity",
    }
    with http_stream_backoff(
        "GET", url, headers=headers, follow_redirects=True, timeout=30, max_retries=2
    ) as response:
        hf_raise_for_status(response)
        # A mirror may ignore the range, and send the file from its start.
        skip = 0 if response.status_code == 206 else start
        for chunk in response.iter_bytes():
            data += chunk[skip:]
            skip = max(0, skip - len(chunk))
            if len(data) >= stop - start:
                break
    return bytes(data[: stop - start])

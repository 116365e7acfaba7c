"""Why the hub did not give a file, in words."""

from headlong.core.errors import first_line


def hub_failure(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    match error:
        case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
            cause = first_line(error.__cause__ or error).rstrip(".")
            return f"it is not in the cache, and the hub did not give it ({cause})"
        case errors.GatedRepoError():
            return "the model is gated. Accept its terms on the hub, then run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return "there is no such folder, and the hub has no such public model"
        case errors.RevisionNotFoundError():
            return f"the hub has no revision {revision!r} of it"
    return first_line(error).rstrip(".")

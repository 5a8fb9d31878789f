"""Reading a TOML file that a person wrote, with errors that name the file and the key."""

import tomllib
from pathlib import Path

from pydantic import BaseModel, ValidationError


def load[T: BaseModel](path: Path, model: type[T], failure: type[Exception]) -> T:
    """Raises `failure`."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise failure(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise failure(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise failure(f"{path} is not valid TOML: {error}.") from None
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise failure("\n".join(_mistake(path, one["loc"], one["msg"]) for one in error.errors())) from None


def _mistake(path: Path, location: tuple[int | str, ...], message: str) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    return ": ".join(filter(None, [str(path), key, message.removeprefix("Value error, ")]))

"""Turn text into ids and back. The tokenizer is loaded only when it is needed."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput, optional_import
from sweep.base.fingerprint import fingerprint

BYTES = "bytes"  # the built-in tokenizer, for which each UTF-8 byte is one token
_LARGEST_BYTE = 255


@dataclass(frozen=True)
class Tokenizer:
    name: str
    trust_remote_code: bool = False

    @functools.cached_property
    def _loaded(self) -> Any:
        transformers = optional_import("transformers", "hf")
        path = Path(self.name).expanduser()
        try:
            if path.is_file():
                return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
            return transformers.AutoTokenizer.from_pretrained(
                str(path) if path.exists() else self.name, trust_remote_code=self.trust_remote_code
            )
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise BadInput(
                f"Cannot load the tokenizer {self.name}: {str(error).strip().splitlines()[0]} "
                "Set data.tokenizer to a Hub name, a folder, a tokenizer.json or `bytes`."
            ) from None

    def identity(self) -> list[str]:
        """A key for the cache, which changes when a local tokenizer's files do."""
        path = Path(self.name).expanduser()
        if self.name == BYTES or not path.exists():
            return [self.name]
        files = [path] if path.is_file() else sorted(path.glob("tokenizer*"))
        return [str(path.resolve()), *map(fingerprint, files)]

    def encode(self, texts: list[str]) -> list[Any]:
        if self.name == BYTES:
            return [memoryview(text.encode(errors="replace")) for text in texts]
        return list(self._loaded(texts, return_attention_mask=False, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        if self.name == BYTES:
            return bytes(min(token, _LARGEST_BYTE) for token in ids).decode(errors="replace")
        return str(self._loaded.decode(ids))

    def mask_id(self) -> int | None:
        return None if self.name == BYTES else self._loaded.mask_token_id

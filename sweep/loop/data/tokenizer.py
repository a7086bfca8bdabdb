"""Turn text into ids and back. The tokenizer is loaded only when it is needed."""

import functools
import re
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
    def loaded(self) -> Any:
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
        files = (
            [path] if path.is_file() else sorted([*path.glob("tokenizer*"), *path.glob("chat_t*")])
        )
        return [str(path.resolve()), *map(fingerprint, files)]

    @functools.cached_property
    def chat_template(self) -> str:
        if self.name == BYTES or not self.loaded.chat_template:
            return ""
        return str(self.loaded.get_chat_template())

    @functools.cached_property
    def closing_tokens(self) -> int:
        """How many special tokens it puts after a text, as BERT's does with [SEP]."""
        if self.name == BYTES:
            return 0
        is_special = self.loaded("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return len(is_special) - len(bytes(is_special).rstrip(b"\1"))

    @functools.cached_property
    def end_of_text(self) -> str:
        """What to add to a text. It is empty if there is no such token, or it is added anyway."""
        return "" if self.name == BYTES or self.closing_tokens else self.loaded.eos_token or ""

    @functools.cached_property
    def special_token(self) -> re.Pattern[str]:
        tokens = sorted({*self.loaded.get_added_vocab(), *self.loaded.all_special_tokens}, key=len)
        return re.compile(rf"\s*({'|'.join(map(re.escape, reversed(tokens)))})")

    def encode(self, texts: list[str]) -> list[Any]:
        if self.name == BYTES:
            return [memoryview(text.encode(errors="replace")) for text in texts]
        return list(self.loaded(texts, return_attention_mask=False, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        if self.name == BYTES:
            return bytes(min(token, _LARGEST_BYTE) for token in ids).decode(errors="replace")
        return str(self.loaded.decode(ids))

    def mask_id(self) -> int | None:
        return None if self.name == BYTES else self.loaded.mask_token_id

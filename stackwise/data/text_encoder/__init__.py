"""Vocabularies: objects that `encode` text as ids and `decode` it again."""

from stackwise.data.text_encoder.base import (
    EOS,
    EOS_ID,
    NUM_RESERVED_TOKENS,
    PAD,
    PAD_ID,
    RESERVED_TOKENS,
    RESERVED_TOKENS_BYTES,
    ByteTextEncoder,
    RealEncoder,
    TextEncoder,
    strip_ids,
)
from stackwise.data.text_encoder.bert import (
    BertBasicEncoder,
    BertEncoder,
    BertWordpieceTokenizer,
    whitespace_tokenize,
)
from stackwise.data.text_encoder.listed import (
    ClassLabelEncoder,
    OneHotClassLabelEncoder,
    TokenTextEncoder,
)
from stackwise.data.text_encoder.strings import (
    is_unicode,
    native_to_unicode,
    to_unicode,
    to_unicode_ignore_errors,
    to_unicode_utf8,
)
from stackwise.data.text_encoder.subword import SubwordTextEncoder

__all__ = [
    "EOS",
    "EOS_ID",
    "NUM_RESERVED_TOKENS",
    "PAD",
    "PAD_ID",
    "RESERVED_TOKENS",
    "RESERVED_TOKENS_BYTES",
    "BertBasicEncoder",
    "BertEncoder",
    "BertWordpieceTokenizer",
    "ByteTextEncoder",
    "ClassLabelEncoder",
    "OneHotClassLabelEncoder",
    "RealEncoder",
    "SubwordTextEncoder",
    "TextEncoder",
    "TokenTextEncoder",
    "is_unicode",
    "native_to_unicode",
    "strip_ids",
    "to_unicode",
    "to_unicode_ignore_errors",
    "to_unicode_utf8",
    "whitespace_tokenize",
]

"""Fields, which turn columns into arrays and back.

To add a kind, write a subclass of `Field` in a new file, decorate it with `register_field`, and
import it here.
"""

from stackwise.data.fields.arrays import ArrayField
from stackwise.data.fields.base import Field, Prediction
from stackwise.data.fields.categories import CategoryField
from stackwise.data.fields.chats import AnswerField, PromptField
from stackwise.data.fields.features.table import TableField
from stackwise.data.fields.images import ImageField
from stackwise.data.fields.numbers import NumberField, StandardizedField
from stackwise.data.fields.pairs import GroupField, MatchField, TextPairField
from stackwise.data.fields.pretrained_text import PretrainedTextField
from stackwise.data.fields.registry import register_field
from stackwise.data.fields.sequences import SequenceField, TargetSequenceField
from stackwise.data.fields.sets import SetField
from stackwise.data.fields.text import TextField

__all__ = [
    "AnswerField",
    "ArrayField",
    "CategoryField",
    "Field",
    "GroupField",
    "ImageField",
    "MatchField",
    "NumberField",
    "Prediction",
    "PretrainedTextField",
    "PromptField",
    "SequenceField",
    "SetField",
    "StandardizedField",
    "TableField",
    "TargetSequenceField",
    "TextField",
    "TextPairField",
    "register_field",
]

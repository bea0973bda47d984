"""Recurrent layers and their cells."""

from stackwise.layers.rnn.cells import ConvGRUCell, GeneralGRUCell, GRUCell, InnerSRUCell, LSTMCell
from stackwise.layers.rnn.sequences import GRU, LSTM, SRU, MakeZeroState, ScanSRUCell

__all__ = [
    "GRU",
    "LSTM",
    "SRU",
    "ConvGRUCell",
    "GRUCell",
    "GeneralGRUCell",
    "InnerSRUCell",
    "LSTMCell",
    "MakeZeroState",
    "ScanSRUCell",
]

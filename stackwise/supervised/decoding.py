"""Decoding from autoregressive models: `generate`, and Trax's functions that go step by step."""

from stackwise.decoding.beam_search import beam_search
from stackwise.decoding.chat import Chat
from stackwise.decoding.generation import generate, generate_stream
from stackwise.decoding.prompt_cache import PromptCache
from stackwise.decoding.stepwise import autoregressive_sample, autoregressive_sample_stream

__all__ = [
    "Chat",
    "PromptCache",
    "autoregressive_sample",
    "autoregressive_sample_stream",
    "beam_search",
    "generate",
    "generate_stream",
]

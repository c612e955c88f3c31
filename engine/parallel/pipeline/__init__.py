"""A model's layers in stages on different ranks, on torch's pipeline schedules."""

from .strategy import Pipelined as Pipelined

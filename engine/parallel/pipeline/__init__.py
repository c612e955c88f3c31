"""Pipeline parallelism, built on torch's pipeline schedules."""

from .strategy import PipelineStrategy as PipelineStrategy

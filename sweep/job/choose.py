"""Which job a configuration is."""

from sweep.catalog.spec import TrialSpec
from sweep.config.spec import spec_of
from sweep.job.loop import LoopJob
from sweep.job.protocol import Job
from sweep.job.script import ScriptJob
from sweep.records.record import Record


def job_of(source: TrialSpec | Record) -> Job:
    spec = spec_of(source) if isinstance(source, Record) else source
    return ScriptJob(spec) if spec.script else LoopJob(spec)

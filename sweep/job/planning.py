"""Which plan a study has."""

from collections.abc import Sequence

from sweep.config.overrides import Setting
from sweep.config.request import Request
from sweep.job.loop_plan import LoopPlan
from sweep.job.plan import Plan
from sweep.job.script_plan import ScriptPlan


def plan_for(request: Request, settings: Sequence[Setting], searched: Sequence[str]) -> Plan:
    return (ScriptPlan if request.script else LoopPlan)(request, settings, searched)

"""The kernel compiler behind `meshfold.fuse`. Only the names listed here are public.

The passes, in order: `trace`, `segment`, `stage`, `schedule`, `nest`, `indexing`, and a target's printer.
"""

from meshfold.kernel.frontend.folding import welford
from meshfold.kernel.passes.schedule import Schedule, ScheduleError
from meshfold.kernel.targets.cuda.emulator import EmulatorError

__all__ = ["EmulatorError", "Schedule", "ScheduleError", "welford"]

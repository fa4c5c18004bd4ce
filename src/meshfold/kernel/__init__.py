"""The kernel compiler behind `meshfold.fuse`. Only the names listed here are public.

The passes, in order: `trace`, `segment`, `stage`, `schedule`, `nest`, `indexing`, and a target's printer.
"""

from meshfold.kernel.cuda.emulator import EmulatorError
from meshfold.kernel.folding import welford
from meshfold.kernel.schedule import Schedule, ScheduleError

__all__ = ["EmulatorError", "Schedule", "ScheduleError", "welford"]

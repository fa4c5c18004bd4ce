"""`make gpu`: check every op on a device, time the hot ones, and write one report, all within a time budget."""

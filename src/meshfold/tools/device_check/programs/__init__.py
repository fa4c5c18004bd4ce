"""Small scripts that run on several real processes. `scripts.py` says how to write one."""

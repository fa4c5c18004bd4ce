"""The CPU target: its scheduler, its C++ printer, and the compiler and cache behind them."""

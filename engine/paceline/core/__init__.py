"""The scheduler and the engine's main loop. Plain Python and NumPy: nothing here knows a model or device."""

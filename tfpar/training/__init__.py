"""fit, evaluate, predict and Loop: the engine with callbacks and progress around it."""

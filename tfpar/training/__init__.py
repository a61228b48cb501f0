"""fit, evaluate, predict and Loop: the runtime with callbacks and progress around it."""

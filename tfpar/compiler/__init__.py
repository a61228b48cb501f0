"""Graph in, graph out: divides a step that was traced for one device. It knows no job, no backend and no Keras."""

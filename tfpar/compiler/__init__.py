"""Graph in, graph out: partitions a step that was traced for one device. It knows no job, no backend and no Keras."""

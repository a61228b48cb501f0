"""Files on local disks, mounted file systems and object stores. Nothing here imports TensorFlow."""

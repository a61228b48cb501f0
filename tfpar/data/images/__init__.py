"""`tfpar.data.image_folder` and the files that it reads."""

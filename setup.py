"""Package discovery; all other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# recipes/ stays at the top of the repository, where people look for examples,
# and is installed as tfpar.recipes.
setup(
    packages=[
        *find_packages(include=["tfpar", "tfpar.*"]),
        "tfpar.recipes",
        "tfpar.recipes.classifier",
        "tfpar.recipes.data",
    ],
    package_dir={"tfpar.recipes": "recipes"},
    package_data={
        "tfpar": ["py.typed"],
        "tfpar.recipes": ["*.ipynb", "*.sbatch", "*.yaml"],
        "tfpar.recipes.data": ["*.gz", "*.md"],
    },
)

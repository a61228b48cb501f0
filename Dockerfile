# docker build -t tfpar .    The host provides the NVIDIA driver; CUDA, cuDNN and NCCL come as Python packages.
FROM python:3.11-slim
ARG EXTRAS=cuda,s3,gs,tfds,pretrained
WORKDIR /src
COPY pyproject.toml setup.py README.md LICENSE ./
COPY tfpar tfpar
COPY recipes recipes
RUN pip install --no-cache-dir ".[$EXTRAS]" && useradd --create-home --uid 1000 tfpar
ENV PYTHONUNBUFFERED=1 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/tfpar
CMD ["python", "-m", "tfpar.recipes.image_classification"]

# Two nodes with four GPUs each, on Kubeflow Trainer 2.2 or later. Set the image (see the Dockerfile) and the bucket, then:
# kubectl apply -f trainjob.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: tfpar
spec:
  runtimeRef:
    name: torch-distributed # for its PET_ variables, which tell each pod its rank; PyTorch is not needed
  trainer:
    image: YOUR_IMAGE
    command: [python, -m, tfpar.recipes.image_classification]
    args: ["--dataset=s3://YOUR_BUCKET/photos", "--output_dir=s3://YOUR_BUCKET/run1"]
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: "4"
  runtimePatches: # NCCL needs more of /dev/shm than a container's 64 MB
    - manager: tfpar/shared-memory
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      spec:
                        containers:
                          - name: node
                            volumeMounts:
                              - name: shared-memory
                                mountPath: /dev/shm
                        volumes:
                          - name: shared-memory
                            emptyDir:
                              medium: Memory

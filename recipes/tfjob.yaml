# For the older Kubeflow Training Operator: four pods, each of which uses all the GPUs that it is given.
# Set the image (see the Dockerfile) and the volume claim, then: kubectl apply -f tfjob.yaml
# A Chief replica may be added with the same template. PS and Evaluator replicas are refused.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: tfpar
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 4
      # When one worker is lost the others exit too. All start again, and resume from the checkpoint.
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 60
          containers:
            - name: tensorflow
              image: YOUR_IMAGE
              command: [python, -m, tfpar.recipes.image_classification]
              args: [--dataset=/shared/photos, --output_dir=/shared/run1]
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - name: shared
                  mountPath: /shared
                - name: shared-memory # NCCL needs more than a container's 64 MB
                  mountPath: /dev/shm
          volumes:
            - name: shared
              persistentVolumeClaim:
                claimName: YOUR_CLAIM
            - name: shared-memory
              emptyDir:
                medium: Memory

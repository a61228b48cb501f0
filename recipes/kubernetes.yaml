# Two pods with four GPUs each. Set the image (see the Dockerfile), the bucket and the
# service account that may use it, then: kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: tfpar
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: tfpar
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tfpar
spec:
  completionMode: Indexed # gives each pod its rank, as JOB_COMPLETION_INDEX
  completions: 2
  parallelism: 2
  backoffLimit: 20 # when one pod is lost the others exit too; all start again, and resume from the checkpoint
  template:
    spec:
      subdomain: tfpar
      serviceAccountName: YOUR_ACCOUNT
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 60
      containers:
        - name: tfpar
          image: YOUR_IMAGE
          command: [python, -m, tfpar.recipes.image_classification]
          args: ["--dataset=s3://YOUR_BUCKET/photos", "--output_dir=s3://YOUR_BUCKET/run1"]
          env:
            - name: WORLD_SIZE # the same as completions
              value: "2"
            - name: MASTER_ADDR
              value: tfpar-0.tfpar
          resources:
            limits:
              nvidia.com/gpu: "4"
          volumeMounts:
            - name: shared-memory # NCCL needs more than a container's 64 MB
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory

# Four ranks as an indexed Job. Set the image and its command, then:
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes.yaml
#
# Kubernetes puts each pod's rank in JOB_COMPLETION_INDEX, and the Service gives rank 0 its name.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image
          command: [train]
          env:
            - name: BURN_CCL_SIZE
              value: "4"
            - name: BURN_CCL_ADDR
              value: train-0.train:29500
            - name: BURN_CCL_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret

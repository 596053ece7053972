# Each run of the pod adds a line to a file that outlives it.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: notes
spec:
  capacity:
    storage: 1Gi
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Retain
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notes
spec:
  volumeName: notes
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: writer
spec:
  restartPolicy: Never
  containers:
    - name: writer
      image: host
      command: [sh, -c, "date >> /notes/runs; cat /notes/runs"]
      volumeMounts:
        - name: notes
          mountPath: /notes
  volumes:
    - name: notes
      persistentVolumeClaim:
        claimName: notes

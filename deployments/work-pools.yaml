# Each Kubernetes work pool's base job template, by the pool's name.
# A flow pod only starts workloads and follows them, so it is small and holds no accelerator.
tpu: &flow-pod
  variables:
    type: object
    properties:
      image: {type: string, title: Image, description: "The flow image, with flows/ and blocks/ in it."}
      namespace: {type: string, title: Namespace}
      image_pull_policy: {type: string, title: Image pull policy, enum: [Always, IfNotPresent], default: IfNotPresent}
      cpu: {type: string, title: CPU, default: 500m}
      memory: {type: string, title: Memory, default: 2Gi}
      env: {type: object, title: Environment, additionalProperties: {type: string}}
  job_configuration:
    namespace: "{{ namespace }}"
    # Only a process worker reads this, and finds the flows where it was started.
    working_dir: .
    env:
      # Pauses double from 2 s, so this rides out half an hour without a server. A 429 uses one up too.
      PREFECT_CLIENT_MAX_RETRIES: "10"
      PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "60"
      PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
      DO_NOT_TRACK: "1"
    job_manifest:
      apiVersion: batch/v1
      kind: Job
      metadata:
        namespace: "{{ namespace }}"
      spec:
        # With 0, Prefect reschedules the run of an evicted pod, and the new pod re-attaches.
        backoffLimit: 0
        # Or the Job fails as soon as its pod is told to stop, and the worker reports a crash over that.
        podReplacementPolicy: Failed
        ttlSecondsAfterFinished: 3600
        template:
          metadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          spec:
            # Prefect's worker insists on these two here. Kubernetes ignores them.
            parallelism: 1
            completions: 1
            restartPolicy: Never
            serviceAccountName: seatrial-flow
            securityContext:
              runAsNonRoot: true
              seccompProfile: {type: RuntimeDefault}
            containers:
              - name: prefect-job
                image: "{{ image }}"
                imagePullPolicy: "{{ image_pull_policy }}"
                # For what a flow needs in its environment and no manifest may show, such as S3's AWS_* variables.
                envFrom:
                  - secretRef: {name: seatrial-env, optional: true}
                resources:
                  requests: {cpu: "{{ cpu }}", memory: "{{ memory }}"}
                  limits: {memory: "{{ memory }}"}
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}

gpu: *flow-pod

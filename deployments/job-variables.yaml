# The one place that names the flow image, and the namespace of the workers and their flow pods.
# Every deployment gets these. Any other variable of work-pools.yaml may be set here too.
image: us-docker.pkg.dev/my-project/seatrial/flows:latest
namespace: seatrial

"""Cloud TPU and Compute Engine on loopback, with a real OpenSSH server for each worker.

The `vms` fixture gives a `Vms`:

    vms.tpu_target(**fields), vms.gpu_target(**fields)    targets that lead here
    vms.ssh_port            any other target needs only this as its `ssh_port`; any project and zone will do
    vms.endpoints           for `Site(endpoints=…)`. Google's default credentials, of this process and
                            its children, already lead to `vms.tokens`
    vms.backend(site, target)
    vms.programs            a folder that is first on every script's PATH
    vms.program(name, text) puts a bash script there
    vms.workers             every `Sshd` so far, in order of boot: `.name` (its node or instance), `.index`,
                            `.home` (kept after the VM is gone), `.running`, `.cut()`, `.mend()`
    vms.workers_of(name)    those of one workload
    vms.left()              names of the queued resources and instances that exist
    vms.tpu, vms.compute    the APIs, with `.requests` and their faults; see tpu_api.py and compute_api.py

Scripts run as the target's `ssh_user`, with no privileges and no working sudo, in a scratch home. They see
only their own worker's processes, and their own /tmp, in which the test's `tmp_path` is shared. They can
write in `tmp_path` itself, and in folders made with `vms.folder(name)`. They share the machine's network,
so put stand-ins for whatever downloads on their PATH.
"""

# `seatrial deploy` saves these once for each site. It fills in the site's name, the tag that
# only that site's suites carry, and the id of its deployment of seatrial-revive.
- name: seatrial-${site}-revive
  description: Starts a crashed run of a suite again, at most three times.
  trigger:
    type: event
    posture: Reactive
    expect: [prefect.flow-run.Crashed]
    match: &any-run
      prefect.resource.id: prefect.flow-run.*
    # A test's subflow has no deployment, and upkeep flows lack the tag.
    match_related: &of-a-suite
      - prefect.resource.id: prefect.tag.${suite_tag}
      - prefect.resource.role: deployment
    for_each: [prefect.resource.id]
  actions:
    - type: run-deployment
      source: selected
      deployment_id: ${revive_id}
      parameters:
        flow_run_id: "{{ event.resource.id | replace('prefect.flow-run.', '') }}"

- name: seatrial-${site}-heartbeat
  description: Marks a run of a suite Crashed when its heartbeat stops, or never begins.
  trigger:
    type: event
    posture: Proactive
    after:
      - prefect.flow-run.heartbeat
      # A pod that starts while the server is down ends at once, and its worker cannot report that.
      - prefect.flow-run.Pending
      - prefect.flow-run.Submitting
      - prefect.flow-run.InfrastructurePending
    # Another heartbeat, or any change of state: a run that was rescheduled or cancelled is not dead.
    expect: [prefect.flow-run.*]
    within: 600
    match: *any-run
    match_related: *of-a-suite
    for_each: [prefect.resource.id]
  actions:
    - type: change-flow-run-state
      state: CRASHED
      message: Its heartbeat stopped, or never began.

# The Home Assistant app. It lies at the top, since the Supervisor builds an app from the folder of this file.
name: edge-fsdil
slug: edge_fsdil
version: "0.4.0"
description: Tells what a camera shows, learns from a few pictures, and stores none of them
arch: [amd64, aarch64]
stage: experimental

ingress: true
ingress_port: 8321
panel_icon: mdi:eye-check
homeassistant_api: true # for its cameras
services: [mqtt:want]
video: true # for a USB camera

ulimits:
  core: 0 # a core dump would put frames on the disk
timeout: 30
backup: cold # the history and a lesson in progress cannot be copied while they are written
backup_exclude: [.cache] # engines and downloads

# Each is the setting of that name, apart from the last.
options:
  name: edge-fsdil
  mqtt_teach: false
schema:
  name: str
  mqtt_teach: bool
  mqtt: str?
  mqtt_password: password?
  fleet: str?
  adopt: bool?
  webhook: password?
  history_days: float(0,3650)?
  unsure_frames: int(0,500)?
  token: password?
  forget_certificates: bool?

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

# A core dump or swap would put frames on the disk. With no limit, the app locks its memory.
ulimits:
  core: 0
  memlock: -1
timeout: 30

# It goes on running. Only the history is written in place, so that gets a whole copy first.
backup_pre: python3 /opt/edge-fsdil/docker/home_assistant_app.py before-backup
backup_post: python3 /opt/edge-fsdil/docker/home_assistant_app.py after-backup
# What comes back by itself, and what may vanish while it is packed.
backup_exclude: [.cache, .local/share/edge-fsdil/backbones, .partial-*, events.sqlite-journal]

# Each is the setting of that name.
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

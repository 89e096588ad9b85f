"""The web page, HTTP API and MQTT."""

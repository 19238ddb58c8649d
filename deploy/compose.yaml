# One replica with its monitoring: docker compose -f deploy/compose.yaml up --build
# Nothing here asks for a password, so every port is published on loopback only.
name: headrace

services:
  headrace:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      HEADRACE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      HEADRACE_DEVICE: cuda # so that a missing GPU is an error, and not a slow server
      HEADRACE_HTTP_PORT: 8000
      HF_TOKEN: # passed on if it is set
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
      - 127.0.0.1:9470:9470
    volumes:
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 130s # the drain's notice and timeout, and a little more

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/headrace.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/headrace.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/headrace.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/headrace.json:ro
    restart: unless-stopped

volumes:
  cache:
  prometheus:

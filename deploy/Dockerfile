# From the repository's root: docker build -f deploy/Dockerfile -t supervised-vllm .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0
FROM ${VLLM_IMAGE}

COPY pyproject.toml README.md /tmp/supervise/
COPY engine_adapter /tmp/supervise/engine_adapter
COPY probes /tmp/supervise/probes
COPY supervisor /tmp/supervise/supervisor
COPY systemd /tmp/supervise/systemd
RUN python3 -m pip install --no-cache-dir /tmp/supervise && rm -r /tmp/supervise

# Probes and balancers come from outside the container.
ENV SUPERVISE_LISTEN=0.0.0.0:8780
EXPOSE 8000 8780

# Arguments go to `vllm serve`; set the supervisor's options as SUPERVISE_* variables.
ENTRYPOINT ["supervise", "run", "--", "vllm", "serve"]

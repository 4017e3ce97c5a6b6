"""These tests import other projects' packages, and fail without them. `make test-integrations` installs them."""

import os

os.environ.update(
    GRADIO_ANALYTICS_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    FASTMCP_CHECK_FOR_UPDATES="off",
)

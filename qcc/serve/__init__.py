"""`qcc serve`: a language model behind OpenAI's protocol. Only the command is public."""

from qcc.support.extras import require

require("serve", "servers", "starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance")

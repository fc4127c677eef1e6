"""Policy Adaptation during Deployment (PAD)."""

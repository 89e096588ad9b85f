"""Training prompts: PGO-BEn and VPrompt."""

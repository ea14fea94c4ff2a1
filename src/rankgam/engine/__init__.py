"""The penalised rank fit that both methods build on."""

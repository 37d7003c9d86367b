apiVersion: v2
name: paceline
description: One model behind paceline's OpenAI-compatible server
type: application
version: 0.2.0

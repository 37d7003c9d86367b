"""The pages' interactive charts, as plotly.js figures. Each module draws one kind."""

"""A run as one HTML file. Python words and thins it; the scripts in `assets/` draw it with plotly.js."""

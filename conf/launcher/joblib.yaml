name: joblib
workers: 2

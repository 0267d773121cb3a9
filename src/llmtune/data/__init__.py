"""Sources -> layouts -> chat rendering -> sequences -> packed rows."""

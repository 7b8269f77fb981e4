-- No table changes. Claims step past full keys in one statement.
SELECT;
